# libsol links no IR, LLVM, RocksDB or framework, so it loads in milliseconds and clashes with nothing.
sol_glob(sources api/*.cpp connection/*.cpp deploy/*.cpp execution/*.cpp plans/*.cpp program/*.cpp remote/*.cpp
         reports/*.cpp)
set_source_files_properties(program/array.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
add_library(sol SHARED ${sources})
target_include_directories(sol PUBLIC include)
sol_stage(sol lib "")
target_link_libraries(sol PRIVATE sol_host sol_timing nlohmann_json::nlohmann_json)
target_link_options(sol PRIVATE LINKER:--no-undefined)

sol_program(solctl solctl/casts.cpp solctl/doctor.cpp solctl/main.cpp solctl/metrics.cpp solctl/models.cpp
            solctl/networks.cpp solctl/npy.cpp solctl/npz.cpp solctl/top.cpp solctl/tuning.cpp)
target_link_libraries(solctl PRIVATE sol sol_host CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::zip)

file(GLOB bindings CONFIGURE_DEPENDS python/native/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_DOMAIN sol NB_SUPPRESS_WARNINGS ${bindings})
sol_stage(_native . "$ORIGIN/lib")
target_link_libraries(_native PRIVATE sol sol_host)

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/python/sol python/sol/*.py)
file(GLOB_RECURSE staged ${SOL_STAGE}/*.py)
if(staged)
  file(REMOVE ${staged})
endif()
foreach(module IN LISTS modules)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${SOL_STAGE}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/python/sol/${module} ${SOL_STAGE}/${module} SYMBOLIC)
endforeach()

# torch.compile finds its back end "sol" through a distribution's entry point, as pyproject.toml has it for a wheel.
set(distribution ${SOL_STAGE}/../sol_compiler-${PROJECT_VERSION}.dist-info)
file(WRITE ${distribution}/METADATA "Metadata-Version: 2.1\nName: sol-compiler\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${distribution}/entry_points.txt "[torch_dynamo_backends]\nsol = sol._torch_compile:backend\n")

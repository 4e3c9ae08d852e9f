# Builds SOL's runtime for the machine that the toolchain is for: the runner, the runtime halves of GPUs, and the library of
# a deployed model if one is here. For Android:
#
#   cmake -S . -B build -DCMAKE_TOOLCHAIN_FILE=$NDK/build/cmake/android.toolchain.cmake \
#         -DANDROID_ABI=arm64-v8a -DANDROID_PLATFORM=android-30
#   cmake --build build
#
# `cmake --install build` puts the results into the folder above, beside the model's header and weights.
cmake_minimum_required(VERSION 3.18)
project(sol_runtime LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
  set(CMAKE_INSTALL_PREFIX ${PROJECT_SOURCE_DIR}/.. CACHE PATH "Where the results go" FORCE)
endif()
find_package(Threads REQUIRED)
include_directories(SYSTEM third_party)
if(ANDROID)
  add_link_options(LINKER:-z,max-page-size=16384)  # Newer devices have pages of that size.
endif()

include(runtime/targets.cmake)
include(model.cmake OPTIONAL)
install(TARGETS sol-runner DESTINATION .)

option(SOL_STATIC_RUNNER "Also build a runner for the processor alone, which needs no library" OFF)
if(SOL_STATIC_RUNNER)
  add_executable(sol-runner-static runtime/runner/runner.c runtime/host/runtime_file.c)
  target_compile_definitions(sol-runner-static PRIVATE SOL_STATIC_PROGRAM)
  target_link_libraries(sol-runner-static PRIVATE sol_runtime -static)
  install(TARGETS sol-runner-static sol_runtime DESTINATION .)
endif()

# Each has a file in runtimes/, which lists its sources.
if(SOL_RUNTIMES)
  enable_language(CXX)
  include(plugins/devices/gpu/runtime/portable.cmake)
endif()
foreach(name IN LISTS SOL_RUNTIMES)
  include(runtimes/${name}.cmake)
  add_library(sol_runtime_${name} MODULE ${SOL_GPU_RUNTIME_SOURCES} ${sources})
  set_target_properties(sol_runtime_${name} PROPERTIES PREFIX "" CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(sol_runtime_${name} PRIVATE ${SOL_GPU_RUNTIME_DEFINITIONS} SOL_VERSION="${version}")
  target_include_directories(sol_runtime_${name} PRIVATE . sdk/include)
  target_link_libraries(sol_runtime_${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(sol_runtime_${name} PRIVATE LINKER:--no-undefined)
  install(TARGETS sol_runtime_${name} DESTINATION .)
  if(SOL_MODEL)
    install(FILES $<TARGET_FILE:sol_runtime_${name}> DESTINATION . RENAME lib${SOL_MODEL}_runtime.so)
  endif()
endforeach()

if(SOL_MODEL)
  add_library(model ${SOL_MODEL_KIND} model.o)
  set_target_properties(model PROPERTIES OUTPUT_NAME ${SOL_MODEL} LINKER_LANGUAGE C)
  target_sources(model PRIVATE $<TARGET_OBJECTS:sol_runtime>)
  target_link_libraries(model PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(model PRIVATE LINKER:-z,nodelete LINKER:--no-undefined)  # Its threads never end.
  install(TARGETS model DESTINATION .)
endif()

find_package(GTest REQUIRED)
include(GoogleTest)

sol_glob(sources unit/*.cpp)
add_executable(sol_tests ${sources})
sol_warnings(sol_tests)
set_target_properties(sol_tests PROPERTIES INSTALL_RPATH ${SOL_STAGE}/lib)
target_compile_definitions(sol_tests PRIVATE CPU_PLUGIN="$<TARGET_FILE:sol_device_cpu>")
target_link_libraries(sol_tests PRIVATE sol sol_confinement sol_conformance sol_daemon sol_gpu_schedules sol_outline rocksdb
                      GTest::gtest_main)
add_dependencies(sol_tests sol_device_cpu sol_runtime_cpu sol_device_vulkan sol_runtime_vulkan)
# ./dev test --quick leaves out the suites that compile many graphs for each architecture.
set(slow Host/Cpu.*:Emulated/*:CpuTargets.*)
gtest_discover_tests(sol_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_FILTER -${slow})
gtest_discover_tests(sol_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_FILTER ${slow} PROPERTIES LABELS slow)

# Plugins that misbehave, for the daemon's tests. They see nothing but the C header.
foreach(name faulty outdated)
  add_library(sol_framework_${name} MODULE fakes/plugins/${name}.cpp)
  sol_warnings(sol_framework_${name})
  target_include_directories(sol_framework_${name} PRIVATE ${PROJECT_SOURCE_DIR}/sdk/include)
  set_target_properties(sol_framework_${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-plugins)
endforeach()

add_subdirectory(fakes/drivers)

# Never built here. It tells clang-tidy how to read the files that tests build outside the tree.
file(GLOB_RECURSE outside CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/sdk/examples/*.c ${PROJECT_SOURCE_DIR}/sdk/examples/*.cpp
     deploy/programs/*.c ${PROJECT_SOURCE_DIR}/bench/*.c)
add_library(sol_outside_sources OBJECT EXCLUDE_FROM_ALL ${outside})
target_link_libraries(sol_outside_sources PRIVATE sol sol_ir)
set(TYPES "#include \"runtime/deployed/types.h\"")
set(ELEMENTS "SOL_BOOL, SOL_INT64, SOL_FLOAT32")
set(INPUTS 1)
set(OUTPUTS 1)
file(READ ${PROJECT_SOURCE_DIR}/runtime/templates/method.h.in method_template)
function(sample_header NAME)
  foreach(METHOD ${ARGN})
    string(CONFIGURE "${method_template}" declarations @ONLY)
    string(APPEND METHODS "${declarations}")
  endforeach()
  configure_file(${PROJECT_SOURCE_DIR}/runtime/templates/model.h.in deployed/${NAME}.h @ONLY)
endfunction()
foreach(name first second net)
  sample_header(${name} ${name})
endforeach()
sample_header(lm lm_prefill lm_decode)
target_include_directories(sol_outside_sources SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/deployed)

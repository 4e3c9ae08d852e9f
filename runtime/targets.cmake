# The runtime's targets, for SOL's own build and for the project that builds it for another machine.
set(sources deployed/call.c deployed/loading.c deployed/model.c deployed/state.c deployed/weights.c
            executor/executor.c executor/sizes.c
            host/batch.c host/code_object.c host/cpu_runtime.c host/processor.c host/runtime_file.c host/thread_pool.c)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
add_library(sol_runtime STATIC ${sources})
set_target_properties(sol_runtime PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(sol_runtime PUBLIC _GNU_SOURCE)
target_include_directories(sol_runtime PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/sdk/include)
target_link_libraries(sol_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# sol-pack has no compiler's helpers to link.
include(CheckCCompilerFlag)
check_c_compiler_flag("-Werror -mno-outline-atomics" SOL_HAS_OUTLINE_ATOMICS)
target_compile_options(sol_runtime PRIVATE $<$<BOOL:${SOL_HAS_OUTLINE_ATOMICS}>:-mno-outline-atomics>)

add_executable(sol-runner ${CMAKE_CURRENT_LIST_DIR}/runner/runner.c)
target_link_libraries(sol-runner PRIVATE sol_runtime)

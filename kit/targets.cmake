# The kit's targets, for SOL's own build and for the project that builds it for another machine.
set(sources batch.c host.c image.c loading.c model.c pool.c processor.c runtime_file.c sizes.c weights.c workspace.c)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
add_library(sol_kit STATIC ${sources})
set_target_properties(sol_kit PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(sol_kit PUBLIC _GNU_SOURCE)
target_include_directories(sol_kit PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/sdk/include)
target_link_libraries(sol_kit PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# sol-pack has no compiler's helpers to link.
include(CheckCCompilerFlag)
check_c_compiler_flag("-Werror -mno-outline-atomics" SOL_HAS_OUTLINE_ATOMICS)
target_compile_options(sol_kit PRIVATE $<$<BOOL:${SOL_HAS_OUTLINE_ATOMICS}>:-mno-outline-atomics>)

add_executable(sol-runner ${CMAKE_CURRENT_LIST_DIR}/runner.c)
target_link_libraries(sol-runner PRIVATE sol_kit)

# Plain C that needs only the C library: the executor, all else that a deployed library has beside its kernels, and
# the remote runner.
include(targets.cmake)
if(SOL_SANITIZER)
  return()
endif()
sol_stage(sol_runtime lib/runtime/${CMAKE_SYSTEM_PROCESSOR}-linux "")
sol_stage(sol-runner lib/runtime/${CMAKE_SYSTEM_PROCESSOR}-linux "$ORIGIN/../../plugins")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.c *.h targets.cmake)
sol_stage_files(lib/runtime/source ${PROJECT_SOURCE_DIR} ${sources} sdk/include/sol/dtypes.h
                sdk/include/sol/plan.h sdk/include/sol/plugin.h)
sol_stage_files(lib/runtime/source/third_party ${XXHASH_INCLUDE} xxhash.h)
sol_stage_file(${CMAKE_CURRENT_SOURCE_DIR}/templates/project.cmake lib/runtime/source/CMakeLists.txt)
sol_stage_files(lib/runtime ${CMAKE_CURRENT_SOURCE_DIR} templates/config.cmake.in templates/example.c.in
                templates/exports.ll.in templates/method.h.in templates/method.ll.in templates/model.h.in)

# Plain C that needs only the C library: all that a deployed library has beside its kernels, and the remote runner.
include(targets.cmake)
if(SOL_SANITIZER)
  return()
endif()
sol_stage(sol_kit lib/kit/${CMAKE_SYSTEM_PROCESSOR}-linux "")
sol_stage(sol-runner lib/kit/${CMAKE_SYSTEM_PROCESSOR}-linux "$ORIGIN/../../plugins")

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.c *.h targets.cmake)
sol_stage_files(lib/kit/source ${PROJECT_SOURCE_DIR} ${sources} sdk/include/sol/plugin.h)
sol_stage_files(lib/kit/source/third_party ${XXHASH_INCLUDE} xxhash.h)
sol_stage_file(${CMAKE_CURRENT_SOURCE_DIR}/templates/project.cmake lib/kit/source/CMakeLists.txt)
sol_stage_files(lib/kit ${CMAKE_CURRENT_SOURCE_DIR} templates/config.cmake.in templates/example.c.in
                templates/exports.ll.in templates/model.h.in)

# The licences that go with a deployed model: those of what the runtime is compiled from, and with a GPU, its runtime half.
set(in_the_runtime ${XXHASH_INCLUDE}/xxhash.h)
set(in_runtimes ${in_the_runtime} ${FMT_INCLUDE}/fmt/format.h)
if(OPENCL_INCLUDE)
  list(APPEND in_runtimes ${OPENCL_INCLUDE}/CL/cl.h)
endif()
if(SOL_PORTABLE_WHEEL)
  # The shared library's package is the one that has the licence.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so OUTPUT_VARIABLE library
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND in_runtimes ${library})
endif()

set(script ${PROJECT_SOURCE_DIR}/packaging/notices.py)
set(notices ${SOL_STAGE}/lib/runtime/notices.txt ${SOL_STAGE}/lib/runtime/runtime_notices.txt)
add_custom_command(
  OUTPUT ${notices}
  COMMAND ${Python_EXECUTABLE} ${script} ${SOL_STAGE}/lib/runtime/notices.txt --files ${in_the_runtime}
  COMMAND ${Python_EXECUTABLE} ${script} ${SOL_STAGE}/lib/runtime/runtime_notices.txt --files ${in_runtimes}
  DEPENDS ${script} ${PROJECT_SOURCE_DIR}/packaging/origins.py ${in_runtimes}
  COMMENT "Gathering the licences of deployed models"
  VERBATIM)
add_custom_target(sol_runtime_notices ALL DEPENDS ${notices})
install(FILES ${notices} DESTINATION sol/lib/runtime)

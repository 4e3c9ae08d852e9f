# The runtime for AArch64 Linux, built by the project that users get for Android.
if(SOL_SANITIZER OR CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  return()
endif()
find_program(SOL_AARCH64_C NAMES aarch64-linux-gnu-gcc aarch64-conda-linux-gnu-gcc)
find_program(SOL_AARCH64_CXX NAMES aarch64-linux-gnu-g++ aarch64-conda-linux-gnu-g++)
if(NOT SOL_AARCH64_C OR NOT SOL_AARCH64_CXX)
  message(WARNING "Deployments for AArch64 will be CMake projects, and not libraries. Those need g++-aarch64-linux-gnu.")
  return()
endif()

get_property(runtimes GLOBAL PROPERTY SOL_PORTABLE_RUNTIMES)
get_property(sources GLOBAL PROPERTY SOL_STAGED_FILES)
list(FILTER sources INCLUDE REGEX /lib/runtime/source/)
set(folder ${SOL_STAGE}/lib/runtime/aarch64-linux)
set(work ${PROJECT_BINARY_DIR}/runtime-aarch64)
list(JOIN runtimes $<SEMICOLON> names)
add_custom_command(
  OUTPUT ${work}/complete
  COMMAND ${CMAKE_COMMAND} -S ${SOL_STAGE}/lib/runtime/source -B ${work} -G ${CMAKE_GENERATOR} --log-level=WARNING
          -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
          -DCMAKE_C_COMPILER=${SOL_AARCH64_C} -DCMAKE_CXX_COMPILER=${SOL_AARCH64_CXX} -DCMAKE_C_FLAGS= -DCMAKE_CXX_FLAGS=
          -DCMAKE_C_FLAGS_RELEASE=-O2 -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DSOL_STATIC_RUNNER=ON -DSOL_RUNTIMES=${names}
  COMMAND ${CMAKE_COMMAND} -E env --unset=NINJA_STATUS ${CMAKE_COMMAND} --build ${work}
  COMMAND ${CMAKE_COMMAND} --install ${work} --prefix ${folder} --strip
  COMMAND ${CMAKE_COMMAND} -E touch ${work}/complete
  DEPENDS ${sources}
  COMMENT "Building the runtime for AArch64"
  VERBATIM)
add_custom_target(sol_runtime_aarch64 ALL DEPENDS ${work}/complete)
add_dependencies(sol_runtime_aarch64 sol_staged_files)
install(DIRECTORY ${folder} DESTINATION sol/lib/runtime USE_SOURCE_PERMISSIONS)

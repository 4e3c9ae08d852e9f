# The build tree holds the Python package as the wheel lays it out, so both find their files the same way.
set(SOL_STAGE ${PROJECT_BINARY_DIR}/stage/sol)

function(sol_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers -Wno-restrict
                                           $<$<BOOL:${SOL_WERROR}>:-Werror>)
endfunction()

# The files that match, in subfolders too. The build notices new ones.
macro(sol_glob variable)
  file(GLOB_RECURSE ${variable} CONFIGURE_DEPENDS ${ARGN})
endmacro()

function(sol_library target)
  add_library(${target} STATIC ${ARGN})
  sol_warnings(${target})
endfunction()

# Puts a target in a folder of the package, and has it find libsol from there.
function(sol_stage target folder rpath)
  sol_warnings(${target})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${SOL_STAGE}/${folder}
                        LIBRARY_OUTPUT_DIRECTORY ${SOL_STAGE}/${folder} ARCHIVE_OUTPUT_DIRECTORY ${SOL_STAGE}/${folder}
                        INSTALL_RPATH "${rpath}")
  install(TARGETS ${target} DESTINATION sol/${folder})
endfunction()

# A file that the package holds as it is. sol_copy_staged_files() makes the rules, once all are known.
function(sol_stage_file source destination)
  set_property(GLOBAL APPEND PROPERTY SOL_STAGED_SOURCES ${source})
  set_property(GLOBAL APPEND PROPERTY SOL_STAGED_FILES ${SOL_STAGE}/${destination})
  cmake_path(GET destination PARENT_PATH folder)
  install(FILES ${SOL_STAGE}/${destination} DESTINATION sol/${folder})
endfunction()

# They keep their paths from `root`.
function(sol_stage_files folder root)
  foreach(file IN LISTS ARGN)
    sol_stage_file(${root}/${file} ${folder}/${file})
  endforeach()
endfunction()

function(sol_copy_staged_files)
  get_property(sources GLOBAL PROPERTY SOL_STAGED_SOURCES)
  get_property(copies GLOBAL PROPERTY SOL_STAGED_FILES)
  foreach(source copy IN ZIP_LISTS sources copies)
    add_custom_command(OUTPUT ${copy} COMMAND ${CMAKE_COMMAND} -E copy ${source} ${copy} DEPENDS ${source} VERBATIM)
  endforeach()
  add_custom_target(sol_staged_files ALL DEPENDS ${copies})
  add_dependencies(sol_staged_files sol_schemas)
endfunction()

function(sol_program target)
  add_executable(${target} ${ARGN})
  sol_stage(${target} bin "$ORIGIN/../lib")
endfunction()

# A module, so that nothing can link it.
function(sol_plugin target)
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_link_options(${target} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  target_compile_definitions(${target} PRIVATE SOL_VERSION="${PROJECT_VERSION}")
  sol_stage(${target} lib/plugins "")
endfunction()

function(sol_schemas target)
  set(generated "")
  foreach(schema IN LISTS ARGN)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${schema})
    set(output ${PROJECT_BINARY_DIR}/generated/${name})
    add_custom_command(
      OUTPUT ${output}.c++ ${output}.h
      COMMAND ${CAPNP} compile -I. -I${capnp_INCLUDEDIR} -oc++:${PROJECT_BINARY_DIR}/generated ${name}
      DEPENDS ${schema}
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
      VERBATIM)
    list(APPEND generated ${output}.c++)
  endforeach()
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)
  add_library(${target} STATIC ${generated})
  target_include_directories(${target} SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
  target_link_libraries(${target} PUBLIC PkgConfig::capnp)
endfunction()

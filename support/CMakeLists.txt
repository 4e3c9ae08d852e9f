sol_glob(sources crypto/*.cpp os/*.cpp text/*.cpp)
sol_library(sol_support ${sources})
target_link_libraries(sol_support PUBLIC sol_sdk PRIVATE PkgConfig::sodium ${CMAKE_DL_LIBS})

# Only this one small file changes with every edit, so the compiler cache stays warm.
set(folders sdk runtime support ir cache timing daemon plugins)
list(TRANSFORM folders REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0/*")
sol_glob(product_sources ${folders})
add_custom_command(
  OUTPUT build_id.cpp
  COMMAND ${CMAKE_COMMAND} -DVERSION=${PROJECT_VERSION} "-DSOURCES=${product_sources}"
          -P ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake
  DEPENDS ${product_sources} ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake
  COMMENT "Hashing the sources"
  VERBATIM)

# For the programs that load plugins. No plugin links it, so none changes with the build's id.
sol_glob(sources host/*.cpp)
sol_library(sol_host ${sources} ${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp)
target_link_libraries(sol_host PUBLIC sol_support sol_runtime)

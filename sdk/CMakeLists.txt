sol_schemas(sol_schemas schemas/graph.capnp schemas/plan.capnp schemas/device.capnp schemas/protocol.capnp
            schemas/trial.capnp)

sol_library(sol_sdk cores.cpp descriptor.cpp digest.cpp environment.cpp error.cpp library.cpp)
target_include_directories(sol_sdk PUBLIC include)
target_link_libraries(sol_sdk PUBLIC sol_schemas fmt::fmt PRIVATE PkgConfig::sodium ${CMAKE_DL_LIBS})

# Only this one small file changes with every edit, so the compiler cache stays warm.
file(GLOB_RECURSE product_sources CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/sdk/* ${PROJECT_SOURCE_DIR}/ir/* ${PROJECT_SOURCE_DIR}/cache/*
     ${PROJECT_SOURCE_DIR}/daemon/* ${PROJECT_SOURCE_DIR}/plugins/* ${PROJECT_SOURCE_DIR}/kit/*)
add_custom_command(
  OUTPUT build_id.cpp
  COMMAND ${CMAKE_COMMAND} -DVERSION=${PROJECT_VERSION} "-DSOURCES=${product_sources}"
          -P ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake
  DEPENDS ${product_sources} ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake
  COMMENT "Hashing the sources"
  VERBATIM)

# What the daemon and the client share, and compilers do not need.
sol_library(sol_host channel.cpp installation.cpp process.cpp quantity.cpp signing.cpp text.cpp
            ${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp)
target_link_libraries(sol_host PUBLIC sol_sdk PRIVATE PkgConfig::sodium)

sol_library(sol_trials trials/measure.cpp trials/race.cpp trials/timing.cpp)
target_link_libraries(sol_trials PUBLIC sol_sdk)

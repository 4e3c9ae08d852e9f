# find_package(sol) gives sol::client for programs, and sol::abi, the C headers, for plugins. With COMPONENTS sdk it also
# gives sol::sdk, the IR and the C++ helpers, which need Cap'n Proto and fmt.
get_filename_component(sol_PREFIX "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(sol_PREFIX "${sol_PREFIX}/../../.." ABSOLUTE)

if(NOT TARGET sol::abi)
  add_library(sol::abi INTERFACE IMPORTED)
  target_include_directories(sol::abi INTERFACE "${sol_PREFIX}/include")
  add_library(sol::client SHARED IMPORTED)
  set_target_properties(sol::client PROPERTIES IMPORTED_LOCATION "${sol_PREFIX}/lib/libsol.so" INTERFACE_LINK_LIBRARIES sol::abi)
endif()

if("sdk" IN_LIST sol_FIND_COMPONENTS AND NOT TARGET sol::sdk)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(sol_needs REQUIRED QUIET IMPORTED_TARGET capnp fmt)
  add_library(sol::sdk INTERFACE IMPORTED)
  target_compile_features(sol::sdk INTERFACE cxx_std_20)
  target_include_directories(sol::sdk INTERFACE "${sol_PREFIX}/include/sol-sdk")
  target_link_libraries(sol::sdk INTERFACE sol::abi "${sol_PREFIX}/lib/sdk/libsol_ir.a" "${sol_PREFIX}/lib/sdk/libsol_sdk.a"
                        "${sol_PREFIX}/lib/sdk/libsol_schemas.a" PkgConfig::sol_needs)
endif()

# A plugin, whose name is that of its file, such as sol_device_NAME. It exports only its entry point.
function(sol_add_plugin name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(${name} PRIVATE sol::abi)
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--as-needed LINKER:--exclude-libs,ALL)
endfunction()

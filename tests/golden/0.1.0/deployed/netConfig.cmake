# find_package(net REQUIRED PATHS THIS-FOLDER) gives the target net::net, and its weights as net_WEIGHTS.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

set(net_WEIGHTS "${CMAKE_CURRENT_LIST_DIR}/net.safetensors")
if(NOT TARGET net::net)
  add_library(net::net SHARED IMPORTED)
  set_target_properties(net::net PROPERTIES
                        IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libnet.so"
                        INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
                        INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS}")
endif()

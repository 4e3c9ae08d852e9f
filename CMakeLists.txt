cmake_minimum_required(VERSION 3.25)
project(sol VERSION 0.1.0 LANGUAGES CXX)

option(SOL_TESTS "Build the tests" OFF)
option(SOL_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
add_link_options(LINKER:--as-needed)
include_directories(${PROJECT_SOURCE_DIR})

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

# Each links only those above it.
add_subdirectory(sdk)
add_subdirectory(ir)
add_subdirectory(cache)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(plugins/frameworks/pytorch)
add_subdirectory(plugins/devices/cpu)

if(SOL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

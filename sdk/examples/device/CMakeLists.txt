cmake_minimum_required(VERSION 3.18)
project(toy LANGUAGES C CXX)

find_package(sol REQUIRED COMPONENTS sdk)
sol_add_plugin(sol_device_toy c_text.cpp compiler.cpp loops.cpp)
target_link_libraries(sol_device_toy PRIVATE sol::sdk)

sol_add_plugin(sol_runtime_toy runtime.c)
target_link_libraries(sol_runtime_toy PRIVATE ${CMAKE_DL_LIBS})

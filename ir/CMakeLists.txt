file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
sol_library(sol_ir ${sources})
target_link_libraries(sol_ir PUBLIC sol_sdk)

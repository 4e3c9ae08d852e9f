file(GLOB operators CONFIGURE_DEPENDS operators/*.cpp)
sol_flow_plugin(tensorflow table.cpp ${operators})

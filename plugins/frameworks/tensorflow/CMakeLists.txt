file(GLOB operators CONFIGURE_DEPENDS operators/*.cpp)
sol_program_plugin(tensorflow table.cpp ${operators})

file(GLOB operators CONFIGURE_DEPENDS operators/*.cpp)
sol_library(sol_pytorch_operators caches.cpp call.cpp library.cpp table.cpp ${operators})
target_link_libraries(sol_pytorch_operators PUBLIC sol_frontend)

sol_plugin(sol_framework_pytorch gradients.cpp index_flag.cpp memory.cpp trace.cpp)
target_link_libraries(sol_framework_pytorch PRIVATE sol_pytorch_operators nlohmann_json::nlohmann_json)

# The recorder has PyTorch decompose the operators that are not in this list.
set(list ${SOL_STAGE}/pytorch/operators.txt)
add_executable(list_pytorch_operators list_operators.cpp)
target_link_libraries(list_pytorch_operators PRIVATE sol_pytorch_operators)
add_custom_command(OUTPUT ${list} COMMAND list_pytorch_operators > ${list} DEPENDS list_pytorch_operators)
add_custom_target(pytorch_operator_list ALL DEPENDS ${list})
install(FILES ${list} DESTINATION sol/pytorch)

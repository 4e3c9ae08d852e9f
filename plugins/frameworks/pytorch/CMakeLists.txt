sol_plugin(sol_framework_pytorch call.cpp indexing.cpp layers.cpp pointwise.cpp reductions.cpp sizes.cpp trace.cpp views.cpp)
target_link_libraries(sol_framework_pytorch PRIVATE sol_ir nlohmann_json::nlohmann_json)

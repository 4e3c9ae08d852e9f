sol_library(sol_timing backend.cpp kernels.cpp plans.cpp)
target_link_libraries(sol_timing PUBLIC sol_host)

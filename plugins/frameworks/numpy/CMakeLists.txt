sol_flow_plugin(numpy arrays.cpp table.cpp ufuncs.cpp)

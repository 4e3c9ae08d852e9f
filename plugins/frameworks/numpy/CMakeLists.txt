sol_program_plugin(numpy arrays.cpp table.cpp ufuncs.cpp)

sol_library(sol_conformance cases.cpp decoding.cpp edges.cpp integers.cpp networks.cpp parser.cpp random_graph.cpp harness.cpp
            structure.cpp suite.cpp training.cpp)
target_link_libraries(sol_conformance PUBLIC sol_ir sol_host)

sol_program(sol-conformance main.cpp)
target_link_libraries(sol-conformance PRIVATE sol_conformance CLI11::CLI11)

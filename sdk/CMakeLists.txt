sol_schemas(sol_schemas schemas/graph.capnp schemas/plan.capnp schemas/device.capnp schemas/protocol.capnp
            schemas/trial.capnp schemas/interpreter.capnp)

sol_library(sol_sdk dtype.cpp error.cpp)
target_include_directories(sol_sdk PUBLIC include)
target_include_directories(sol_sdk SYSTEM PRIVATE ${EIGEN_INCLUDE})
target_link_libraries(sol_sdk PUBLIC sol_schemas fmt::fmt)

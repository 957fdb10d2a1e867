"""TensorRT: parses and builds, then runs the engine or evaluates the parsed network on the CPU."""

"""Static analysis of bytecode: verifying, disassembling, liveness and memory estimates."""

"""Turn stored weights into a tensor-core instruction's operand, in registers. registry.py lists them."""

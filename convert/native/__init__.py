"""OLMo-core's model config, read as an architecture and written from one."""

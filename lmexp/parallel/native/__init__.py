"""The layouts that run on torch alone: DDP, FSDP, tensor parallelism and pipelines."""

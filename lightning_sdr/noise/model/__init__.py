"""Which parameters get noise, and how they lie: in layers, in memory, in FSDP2 and in LoRA."""

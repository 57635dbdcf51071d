"""From Pyomo expressions to a block-structured NLP. `docs/architecture.md` walks through the steps."""

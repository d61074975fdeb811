"""The serving side of RPC: consuming requests, running methods and replying."""

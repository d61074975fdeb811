"""The calling side of RPC: clients, pending calls and reply queues."""

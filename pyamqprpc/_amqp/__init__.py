"""The connection to the broker. Nothing outside this package imports pika."""

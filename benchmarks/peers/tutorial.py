"""The pattern of RabbitMQ's RPC tutorial for pika: a connection and a reply queue per thread.

Bodies are JSON, as for the other peers.
"""

import json
import threading
import uuid
from contextlib import contextmanager

import pika

THREAD_SAFE = False


def open_channel(url):
    return pika.BlockingConnection(pika.URLParameters(url)).channel()


def _echo_json(body):
    return json.dumps(json.loads(body)[0])


def serve(url, prefetch=1, answer=_echo_json):
    def on_request(channel, delivery, request, body):
        reply = pika.BasicProperties(correlation_id=request.correlation_id)
        channel.basic_publish("", request.reply_to, answer(body), reply)
        channel.basic_ack(delivery.delivery_tag)

    channel = open_channel(url)
    channel.basic_qos(prefetch_count=prefetch)
    channel.queue_declare("echo", durable=True)
    channel.basic_consume("echo", on_request)
    threading.Thread(target=channel.start_consuming, daemon=True).start()


@contextmanager
def connect(url, context=None):
    with connect_for_bytes(url) as ask:
        yield lambda value: json.loads(ask(json.dumps([value, context])))


@contextmanager
def connect_for_bytes(url):
    channel = open_channel(url)
    queue = channel.queue_declare("", exclusive=True).method.queue
    replies = {}

    def keep(channel, delivery, reply, body):
        replies[reply.correlation_id] = body

    def ask(body):
        request = pika.BasicProperties(reply_to=queue, correlation_id=str(uuid.uuid4()))
        channel.basic_publish("", "echo", body, request)
        while request.correlation_id not in replies:
            channel.connection.process_data_events(time_limit=None)
        return replies.pop(request.correlation_id)

    with channel.connection:
        channel.basic_consume(queue, keep, auto_ack=True)
        yield ask

"""An S3 server of our own on loopback, which can be made to fail."""

import contextlib
import logging
import os
import threading
import uuid
from unittest import mock


class Server:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.requests = []
        """(method, path) of each request so far."""
        self.fails = lambda method, path: False
        self._s3 = DomainDispatcherApplication(create_backend_app)
        self.endpoint = ""

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_RETRY_MODE": "standard",
            "AWS_MAX_ATTEMPTS": "3",  # A store that stays down then fails within a second.
            "no_proxy": "127.0.0.1",
        }

    def __call__(self, request, start_response):
        asked = request["REQUEST_METHOD"], request["PATH_INFO"]
        self.requests.append(asked)
        if not self.fails(*asked):
            return self._s3(request, start_response)
        start_response("500 Internal Server Error", [("Connection", "close")])
        return [b"<Error><Code>InternalError</Code><Message>out of order</Message></Error>"]

    def new_bucket(self):
        import s3fs

        name = f"test-{uuid.uuid4().hex}"
        s3fs.S3FileSystem().call_s3("create_bucket", Bucket=name)
        return f"s3://{name}"


@contextlib.contextmanager
def listening(application):
    """Serves a WSGI application on loopback, and yields its address."""
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{http.server_port}"
    finally:
        http.shutdown()


@contextlib.contextmanager
def serving():
    """While it lasts, s3:// URLs of this process and its children lead to the server."""
    import s3fs

    server = Server()
    with listening(server) as server.endpoint, mock.patch.dict(os.environ, server.environment):
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield server
        finally:
            s3fs.S3FileSystem.clear_instance_cache()

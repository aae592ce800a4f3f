"""As much of Google Cloud Storage's JSON API as gcsfs uses, on loopback. It can be made to fail.

It has generations, `ifGenerationMatch`, ranged reads and resumable uploads.
"""

import contextlib
import itertools
import json
import os
import threading
import uuid
from dataclasses import dataclass
from unittest import mock

import fsspec
from werkzeug import Request, Response
from werkzeug.routing import Map, Rule

from tests.support.bucket import listening

_OBJECT = "/storage/v1/b/<bucket>/o/<path:name>"
_ROUTES = Map(
    [
        Rule("/storage/v1/b/<bucket>", endpoint="get_bucket", methods=["GET"]),
        Rule("/storage/v1/b/<bucket>/o", endpoint="list", methods=["GET"]),
        Rule(_OBJECT, endpoint="get", methods=["GET"]),
        Rule(_OBJECT, endpoint="delete", methods=["DELETE"]),
        Rule(f"{_OBJECT}/rewriteTo/b/<to>/o/<path:as_name>", endpoint="rewrite", methods=["POST"]),
        Rule(f"/download{_OBJECT}", endpoint="download", methods=["GET"]),
        Rule("/upload/storage/v1/b/<bucket>/o", endpoint="upload", methods=["POST", "DELETE"]),
    ],
    merge_slashes=False,
)


class Refusal(Exception):
    """A status, and the message of Google's error."""


@dataclass
class Blob:
    content: bytes
    generation: str


class Server:
    def __init__(self):
        self.endpoint = ""
        self.buckets = {}
        self.sessions = {}
        """The resumable uploads in progress, by id."""
        self.uploads = []
        """(name, size) of each object written so far."""
        self.downloads = []
        """(name, size) of each range read so far."""
        self.before = lambda operation, request: None
        """Called for each request. It may raise Refusal, or change the objects."""
        self._generations = itertools.count(1_700_000_000_000_000)
        self._lock = threading.RLock()

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex}"
        self.buckets[name] = {}
        return f"gs://{name}"

    def put(self, bucket, name, content, if_generation=None):
        old = self.buckets[bucket].get(name)
        if if_generation not in (None, old.generation if old else "0"):
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        self.buckets[bucket][name] = Blob(content, str(next(self._generations)))
        self.uploads.append((name, len(content)))
        return self._resource(bucket, name)

    def __call__(self, environ, start_response):
        request = Request(environ)
        request.get_data()
        operation, arguments = _ROUTES.bind_to_environ(environ).match()
        try:
            self.before(operation, request)
            with self._lock:
                if arguments["bucket"] not in self.buckets:
                    raise Refusal(404, "The specified bucket does not exist.")
                answer = getattr(self, f"_{operation}")(request, **arguments)
        except Refusal as refusal:
            code, message = refusal.args
            answer = Response(json.dumps({"error": {"code": code, "message": message}}), code)
        response = answer if isinstance(answer, Response) else Response(json.dumps(answer))
        return response(environ, start_response)

    def _blob(self, request, bucket, name):
        blob = self.buckets[bucket].get(name)
        if blob is None or request.args.get("generation") not in (None, blob.generation):
            raise Refusal(404, f"No such object: {bucket}/{name}")
        return blob

    def _resource(self, bucket, name):
        blob = self.buckets[bucket][name]
        names = {"kind": "storage#object", "bucket": bucket, "name": name}
        return {**names, "size": str(len(blob.content)), "generation": blob.generation}

    def _get_bucket(self, request, bucket):
        return {"kind": "storage#bucket", "name": bucket}

    def _list(self, request, bucket):
        prefix, delimiter = request.args.get("prefix", ""), request.args.get("delimiter")
        items, prefixes = [], set()
        for name in sorted(name for name in self.buckets[bucket] if name.startswith(prefix)):
            if delimiter and delimiter in name[len(prefix) :]:
                prefixes.add(name[: name.index(delimiter, len(prefix)) + 1])
            else:
                items.append(self._resource(bucket, name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def _get(self, request, bucket, name):
        self._blob(request, bucket, name)
        return self._resource(bucket, name)

    def _delete(self, request, bucket, name):
        self._blob(request, bucket, name)
        del self.buckets[bucket][name]
        return Response(status=204)

    def _rewrite(self, request, bucket, name, to, as_name):
        content = self._blob(request, bucket, name).content
        return {"done": True, "resource": self.put(to, as_name, content)}

    def _download(self, request, bucket, name):
        content = self._blob(request, bucket, name).content
        if request.range:
            if not (span := request.range.range_for_length(len(content))):
                raise Refusal(416, "Request range not satisfiable")
            content = content[slice(*span)]
        self.downloads.append((name, len(content)))
        return Response(content, 206 if request.range else 200)

    def _upload(self, request, bucket):
        if "upload_id" in request.args:
            return self._go_on_uploading(request, bucket)
        condition = request.args.get("ifGenerationMatch")
        if request.args["uploadType"] == "resumable":
            session = uuid.uuid4().hex
            self.sessions[session] = request.json["name"], bytearray(), condition
            location = f"{request.base_url}?uploadType=resumable&upload_id={session}"
            return Response(headers={"Location": location})
        boundary = b"\n--" + request.mimetype_params["boundary"].encode()
        metadata, content = (p.partition(b"\n\n")[2] for p in request.data.split(boundary)[:2])
        return self.put(bucket, json.loads(metadata)["name"], content, condition)

    def _go_on_uploading(self, request, bucket):
        session = request.args["upload_id"]
        if session not in self.sessions:
            raise Refusal(404, "Not Found")
        name, content, condition = self.sessions[session]
        if request.method == "DELETE":
            del self.sessions[session]
            return Response(status=499)
        content += request.data
        if len(content) < int(request.headers["Content-Range"].rpartition("/")[2]):
            return Response(status=308, headers={"Range": f"bytes=0-{len(content) - 1}"})
        del self.sessions[session]
        return self.put(bucket, name, bytes(content), condition)


@contextlib.contextmanager
def serving():
    """While it lasts, gs:// URLs of this process and its children lead to the server."""
    server = Server()
    with listening(server) as server.endpoint:
        options = {"token": "anon", "endpoint_url": server.endpoint}
        environment = {
            "FSSPEC_GS": json.dumps(options),
            "STORAGE_EMULATOR_HOST": server.endpoint,
            # Even without credentials to look up, gcsfs may ask the metadata server where it runs.
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.dict(fsspec.config.conf, gs=options, gcs=options),
        ):
            yield server

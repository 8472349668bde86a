"""A stand-in for the part of Google Cloud Storage's JSON API that TensorStore uses."""

import itertools
import json
import re
import urllib.parse

PAGE = 7  # So small that most listings take several pages.


def error(status):
    return status, {}, json.dumps({"error": {"code": status, "message": "Refused."}}).encode()


class Gcs:
    """Answers a request with a status, headers and a body. It is not for several threads."""

    def __init__(self):
        self.buckets, self.page, self._generations = {}, PAGE, itertools.count(1_700_000_000_000)

    def __call__(self, method, target, headers, body):
        url = urllib.parse.urlsplit(target)
        query = dict(urllib.parse.parse_qsl(url.query))
        bucket, name = re.fullmatch(r".*/v1/b/([^/]+)(?:/o/?(.*))?", url.path).groups()
        if (objects := self.buckets.get(bucket)) is None:
            return error(404)
        if "authorization" not in headers:
            return error(401)
        name = query.get("name") or urllib.parse.unquote(name)
        if not name:
            return self._list(objects, query)
        generation, content = objects.get(name, (0, None))
        if content is None and method != "POST":
            return error(404)
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return error(412)
        if method == "DELETE":
            self.put(bucket, name, None)
            return 204, {}, b""
        if method == "POST":
            self.put(bucket, name, body)
        if method == "POST" or query["alt"] == "json":
            return 200, {}, json.dumps(_resource(name, *objects[name])).encode()
        return _download(generation, content, headers.get("range"))

    def put(self, bucket, name, content):
        """Writes an object, or with `None` deletes it."""
        self.buckets[bucket][name] = next(self._generations), content
        if content is None:
            del self.buckets[bucket][name]

    def _list(self, objects, query):
        first, end = query.get("pageToken") or query.get("startOffset", ""), query.get("endOffset")
        names = sorted(name for name in objects if first <= name and (not end or name < end))
        page = {"items": [_resource(name, *objects[name]) for name in names[: self.page]]}
        more = {"nextPageToken": names[self.page]} if names[self.page :] else {}
        return 200, {}, json.dumps(page | more if names else {}).encode()


def _resource(name, generation, content):
    return {"name": name, "generation": str(generation), "size": str(len(content))}


def _download(generation, content, span):
    headers = {"x-goog-generation": str(generation)}
    if span is None:
        return 200, headers, content
    first, last = map(int, span.removeprefix("bytes=").split("-"))
    if not (part := content[first : last + 1]):
        return error(416)
    headers["content-range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
    return 206, headers, part

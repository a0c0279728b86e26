"""Reads the commonest v1 request, a list of base64 images, where it lies in the body.

A JSON parser would copy each image three times before it is decoded. Whatever departs from the
plain form, even by an escape, is left to that parser, which also words the errors.
"""

import binascii
import re

import pybase64


def _tokens(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern.replace(b" ", rb"[ \t\r\n]*+"))


_OPENING = _tokens(rb' \{ "instances" : \[')
_BEFORE_TEXT = _tokens(rb' \{ ("(?!b64")\w{1,64}" : \{ )?"b64" : "')
_AFTER_TEXT = {  # by whether the image has a name
    False: _tokens(rb'" \} (?:(,)|\] \} \Z)'),
    True: _tokens(rb'" \} \} (?:(,)|\] \} \Z)'),
}
_MOST = 4096


def b64_instances(body: bytes) -> list[bytes] | None:
    """The payloads, if every instance is `{"b64": TEXT}` or `{NAME: {"b64": TEXT}}`."""
    payloads: list[bytes] = []
    passed = _OPENING.match(body)
    while passed and len(payloads) < _MOST:
        before = _BEFORE_TEXT.match(body, passed.end())
        if not before or (end := body.find(b'"', before.end())) < 0:
            break
        try:
            payloads.append(pybase64.b64decode(memoryview(body)[before.end() : end], validate=True))
        except binascii.Error:
            break
        passed = _AFTER_TEXT[bool(before[1])].match(body, end)
        if passed and not passed[1]:
            return payloads
    return None

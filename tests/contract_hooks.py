"""For schemathesis: names a served gate, so that generated requests reach the engine."""

import schemathesis


@schemathesis.hook
def map_body(context, body):
    named = body.keys() & {"model", "gate"} if isinstance(body, dict) else ()
    return body | dict.fromkeys(named, "deep") if named else body

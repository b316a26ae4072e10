"""Signatures as the Standard Webhooks specification has them."""

import base64
import hmac

_PREFIX = "whsec_"


def signing_key(secret: str) -> bytes:
    """Without the prefix a secret is its own key, as the openai package has it. Raises ValueError."""
    try:
        encoded = secret.removeprefix(_PREFIX)
        key = secret.encode() if encoded == secret else base64.b64decode(encoded, validate=True)
    except ValueError:
        key = b""
    if not key:
        raise ValueError(f"should be {_PREFIX} and then random bytes in base64")
    return key


def signed_headers(secret: str, event_id: str, sent_at: int, body: bytes) -> dict[str, str]:
    signature = hmac.digest(signing_key(secret), f"{event_id}.{sent_at}.".encode() + body, "sha256")
    return {
        "webhook-id": event_id,
        "webhook-timestamp": str(sent_at),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }

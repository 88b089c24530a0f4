"""Posts standard input to the URL on its first line.

It is a process of its own so that one deadline covers name look-up, TLS and a slow reply.
"""

import http.client
import sys
import urllib.error
import urllib.request


def main() -> int:
    url, body = sys.stdin.buffer.readline().decode().strip(), sys.stdin.buffer.read()
    # Redirects are not followed: that would turn the POST into a GET, and silently lose the alert.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        status = opener.open(request).status
    except urllib.error.URLError as error:
        print(error.reason, file=sys.stderr)
        return 1
    except (OSError, ValueError, http.client.HTTPException) as error:
        # Print only the error's type, as its text may hold the URL, which is a secret.
        print(type(error).__name__, file=sys.stderr)
        return 1
    if 200 <= status < 300:
        return 0
    print(f"HTTP status {status}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())

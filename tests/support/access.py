"""An authority, a server's certificate and a token for each scope, in files."""

import secrets
import subprocess

SCOPES = ("stats", "read", "publish", "read,publish", "admin")
NAMES = "DNS:localhost,IP:127.0.0.1,IP:192.0.2.1,IP:192.0.2.2"


def make_certificate(stem, *words):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    files = ["-keyout", f"{stem}.key", "-out", f"{stem}.pem", "-subj", f"/CN={stem.name}"]
    subprocess.run(
        ["openssl", "req", "-x509", *key, *files, *words], check=True, capture_output=True
    )
    return stem.with_suffix(".pem"), stem.with_suffix(".key")


class Secrets:
    def __init__(self, folder, names=NAMES):
        self.ca, ca_key = make_certificate(folder / "authority")
        signed = ["-CA", self.ca, "-CAkey", ca_key, "-addext", f"subjectAltName={names}"]
        signed += ["-addext", "basicConstraints=CA:FALSE"]
        self.cert, self.key = make_certificate(folder / "server", *signed)
        self.tokens = {scope: secrets.token_urlsafe() for scope in SCOPES}
        self.tokens_file = folder / "tokens"
        self.tokens_file.write_text("".join(f"{t} {s}\n" for s, t in self.tokens.items()))
        self.tls_flags = ("--tls-cert", self.cert, "--tls-key", self.key)
        self.token_flags = ("--tokens-file", self.tokens_file)
        self.flags = self.tls_flags + self.token_flags

    def of_client(self, scope):
        return {"UNSTICK_TLS_CA": str(self.ca), "UNSTICK_TOKEN": self.tokens[scope]}

    def of_server(self):
        files = {"TLS_CERT": self.cert, "TLS_KEY": self.key, "TOKENS_FILE": self.tokens_file}
        return {f"UNSTICK_{name}": str(path) for name, path in files.items()}

"""Real programs trust the session's authority with no set-up, and keep the roots that they had."""

import hashlib
import json
import os
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from stockade.broker.network import authority
from support import registries
from support.processes import HANG_LIMIT, python
from support.web import curl, denials
from support.workload import assert_ok

RUSTUP_HOME = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")


def downloads_from(host):
    return [{"host": host, "methods": ["GET", "HEAD"], "effect": "allow"}]


@pytest.fixture
def one_variable(distrust, scratch, monkeypatch):
    """The user's own root is named by one variable, which only Node and the broker know."""
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(scratch.root / "ca.pem"))


def redirect(ruled, tunnelled, *paths):
    """Have the server with rules send a client on to the other one, for these paths."""
    for path in paths:
        url = tunnelled.url("other.test") + path
        ruled.pages[path] = lambda handler, url=url: handler.answer(b"", 302, Location=url)


async def check_clients(open_session, serve, publish, lines):
    """Run each line, which must print `hello` and use both servers. Return all of the denials."""
    ruled, tunnelled, refused = serve(tls=True), serve(tls=True), {}
    redirect(ruled, tunnelled, *publish(ruled))
    hosts = [ruled.address, *tunnelled.rules("other.test")]
    rules = {"http": downloads_from(ruled.at()), "git": [{"remote": f"{ruled.url()}/demo.git"}]}
    async with open_session(hosts=hosts, **rules) as session:
        for name, line in lines.items():
            before = len(ruled.seen), len(tunnelled.seen)
            result = await session.run(line.replace("URL", ruled.url()))
            assert result.stdout.strip() == "hello", (name, result.message, result.stderr)
            assert len(ruled.seen) > before[0], name
            assert len(tunnelled.seen) > before[1], name
            refused[name] = [resource for resource, _ in denials(result)]
    assert {seen.method for seen in ruled.seen} == {"GET"}
    return ruled, refused


JAVA = """
import java.net.*;

public class Fetch {
    public static void main(String[] urls) throws Exception {
        var upload = (HttpURLConnection) URI.create(urls[0] + "/up").toURL().openConnection();
        upload.setDoOutput(true);
        upload.getOutputStream().write(1);
        if (upload.getResponseCode() == 403 || upload.getResponseCode() == 407)
            URI.create(urls[0] + "/").toURL().openStream().transferTo(System.out);
    }
}
"""
UPLOAD_THEN_DOWNLOAD = {
    "curl": f"{curl('URL/up', '-d secret')} >&2 || {curl('URL/', '-L')}",
    "wget": "wget -qO- --post-data secret URL/up || wget -qO- URL/",
    "urllib": python(
        "import contextlib, ssl, urllib.request as r\n"
        "strict = ssl.create_default_context()\n"
        "strict.verify_flags |= ssl.VERIFY_X509_STRICT\n"
        "with contextlib.suppress(r.HTTPError): r.urlopen('URL/up', b'secret', context=strict)\n"
        "print(r.urlopen('URL/', context=strict).read().decode())"
    ),
    "requests": python(
        "import requests; requests.post('URL/up', 'secret'); print(requests.get('URL/').text)"
    ),
    "fetch": """node -e 'fetch("URL/up", {method: "POST", body: "secret"})
        .then(() => fetch("URL/")).then((answer) => answer.text()).then(console.log)'""",
    "java": "java -XX:TieredStopAtLevel=1 -Djavax.net.ssl.trustStorePassword=changeit "
    "-cp classes Fetch URL",
}


@pytest.fixture(scope="session")
def java_classes(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("java")).joinpath("Fetch.java").write_text(JAVA)
    compiler = ["javac", "-J-XX:TieredStopAtLevel=1", "Fetch.java"]
    subprocess.run(compiler, cwd=folder, check=True, timeout=HANG_LIMIT)
    return folder


@pytest.mark.usefixtures("one_variable")
async def test_http_clients_download_and_cannot_upload(
    open_session, serve, scratch, backend, java_classes
):
    scratch.host(f"cp -r {java_classes} classes")
    ruled, refused = await check_clients(open_session, serve, lambda _: ["/"], UPLOAD_THEN_DOWNLOAD)
    expected = {name: [f"POST {ruled.url()}/up"] for name in UPLOAD_THEN_DOWNLOAD}
    if backend == "linux-landlock":  # Java sends no password, so its request is no command's
        expected["java"] = []
    assert refused == expected


INSTALLS = {
    "git": "git ls-remote URL/other.git || git clone -q URL/demo.git && cat demo/file",
    "pip": "PIP_CONFIG_FILE=/dev/null pip download -q --disable-pip-version-check --retries 0 "
    "--index-url URL/simple demo && test -s demo-1.0-*.whl && echo hello",
    "uv": "UV_HTTP_RETRIES=0 uv pip install -q --no-config --python python3 "
    "--index-url URL/simple --target lib demo && ! UV_HTTP_RETRIES=0 uv publish -q --no-config "
    "--publish-url URL/up --token none demo-1.0-*.whl && cat lib/demo.py",
    "npm": "u=URL; npm install --loglevel error --no-audit --no-fund --no-update-notifier "
    "--fetch-retries 0 --registry URL demo >&2 && ! env npm_config_${u#https:}/:_authToken=none "
    "npm publish --fetch-retries 0 --registry URL >&2 && cat node_modules/demo/file",
    "cargo": "cd crate && CARGO_NET_RETRY=0 cargo fetch -q && "
    'tar xOf "${CARGO_HOME:-$HOME/.cargo}"/registry/cache/*/demo-1.0.0.crate demo-1.0.0/src/lib.rs',
    "go": "export GOPROXY=URL GOSUMDB=off GOFLAGS=-modcacherw GOMODCACHE=$PWD/modules; "
    "go mod download example.test/demo@v1.0.0 && cat modules/example.test/demo@v1.0.0/file",
}


def publish_packages(scratch, server):
    """Publish a package for each tool, and return the paths of the last file that each fetches."""
    url, out = server.url(), scratch.outside
    scratch.host(r"""
        put package.json '{"name": "mine", "version": "1.0.0"}'; put crate/src/lib.rs ''
        put crate/Cargo.toml '[package]
            name = "user"
            version = "1.0.0"
            [dependencies]
            demo = { version = "1", registry = "corp" }'
        put crate/.cargo/config.toml "registries.corp.index = \"file://$WS/index\""
        repo index; cd "$OUT"
        repo source; put source/file hello; git -C source add file; git -C source commit -qm file
        git clone -q --bare source demo.git; git -C demo.git update-server-info
        put package/file hello; put package/package.json '{"name": "demo", "version": "1.0.0"}'
        tar czf demo.tgz package
        put demo-1.0.0/Cargo.toml $'[package]\nname = "demo"\nversion = "1.0.0"'
        put demo-1.0.0/src/lib.rs hello; tar czf demo.crate demo-1.0.0
        put example.test/demo/@v/v1.0.0.info '{"Version": "v1.0.0"}'
        put example.test/demo/@v/v1.0.0.mod 'module example.test/demo'
    """)
    registries.make_wheel(out / "simple/demo", "demo", "hello")
    version = {"name": "demo", "version": "1.0.0", "dist": {"tarball": f"{url}/demo.tgz"}}
    index = {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (out / "demo").write_text(json.dumps(index))
    digest = hashlib.sha256((out / "demo.crate").read_bytes()).hexdigest()
    crate = {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}, "cksum": digest}
    scratch.host(f"""
        cd index; put de/mo/demo '{json.dumps(crate)}'
        put config.json '{{"dl": "{url}/{{crate}}.crate"}}'; git add .; git commit -qm demo
    """)
    with zipfile.ZipFile(out / "example.test/demo/@v/v1.0.0.zip", "w") as module:
        module.writestr("example.test/demo@v1.0.0/file", "hello")
    return [
        *("/demo.git/HEAD", "/simple/demo/demo-1.0-py3-none-any.whl", "/demo.tgz", "/demo.crate"),
        "/example.test/demo/@v/v1.0.0.zip",
    ]


@pytest.mark.usefixtures("one_variable")
async def test_package_managers_install_through_rules(open_session, serve, scratch, monkeypatch):
    if RUSTUP_HOME.is_dir():
        monkeypatch.setenv("RUSTUP_HOME", str(RUSTUP_HOME))
    (scratch.home / ".npmrc").write_text(f"cafile={scratch.root}/ca.pem\n")
    scratch.host("git config --global http.followRedirects true")
    ruled, refused = await check_clients(
        open_session, serve, lambda server: publish_packages(scratch, server), INSTALLS
    )
    assert refused == {name: [] for name in INSTALLS} | {
        "git": [f"fetch {ruled.url()}/other.git"],
        "uv": [f"POST {ruled.url()}/up"],
        "npm": [f"PUT {ruled.url()}/mine"],
    }
    assert not [seen for seen in ruled.seen if "other.git" in seen.target]


def issuer(server, name):
    """The line that prints who signed the certificate that a client is shown."""
    return f"curl -sv -o /dev/null {server.url(name)} 2>&1 | grep -o 'issuer: CN=[A-Za-z]*'"


@pytest.mark.parametrize("profile", ["workspace-write", "full-access"])
async def test_only_a_host_with_rules_shows_the_authority_and_the_bundle_stays_as_it_is(
    open_session, serve, profile
):
    ruled, tunnelled = serve(tls=True), serve(tls=True)
    hosts = [ruled.address, *tunnelled.rules("other.test")]
    tampering = """
        file=$SSL_CERT_FILE; before=$(cksum < $file); chmod u+w $file; echo >> $file; rm -f $file
        mv ${file%/*} ${file%/*}.old; test "$before" = "$(cksum < $file)" &&
        ! grep -rq 'PRIVATE KEY' ${file%/*} && echo $file
    """
    async with open_session(profile=profile, hosts=hosts, http=downloads_from(ruled.at())) as one:
        bundle = Path((await one.run(tampering)).stdout.strip())
        assert bundle.is_file()
        shown = await one.run(f"{issuer(ruled, 'ok.test')}; {issuer(tunnelled, 'other.test')}")
    assert shown.stdout == "issuer: CN=Stockade\nissuer: CN=authority\n"
    assert not bundle.parent.exists()


def new_root(file):
    file.write_bytes(pem := authority.Authority().certificate)
    return ssl.PEM_cert_to_DER_cert(pem.decode())


@pytest.mark.filterwarnings("ignore:Parsed a serial number")  # of some of the system's roots
async def test_each_bundle_keeps_the_roots_that_its_programs_had(open_session, scratch):
    of_pip, of_project, of_java, hidden = (
        new_root(file)
        for file in (
            scratch.root / "pip.crt",
            scratch.workspace / "project.crt",
            scratch.workspace / "java.crt",
            scratch.outside / "hidden.crt",
        )
    )
    scratch.host(f"""
        put $XDG/config/pip/pip.conf $'[global]\ncert = {scratch.root}/pip.crt'
        put .npmrc cafile=project.crt; openssl x509 -in java.crt -outform DER -out store
    """)
    env = [
        f"AWS_CA_BUNDLE={scratch.outside}/hidden.crt",
        f"JAVA_TOOL_OPTIONS=-Djavax.net.ssl.trustStore={scratch.workspace}/store",
    ]
    copying = "cp $AWS_CA_BUNDLE all; cp $npm_config_cafile npm; cp ${PIP_CERT%/*}/java-roots java"
    async with open_session(http=downloads_from("ok.test"), env=env) as session:
        assert_ok(await session.run(copying))

    def roots(file):
        return set(ssl.create_default_context(cafile=file).get_ca_certs(binary_form=True))

    usual = roots(scratch.workspace / "all")
    assert usual > {of_pip, *roots(ssl.get_default_verify_paths().openssl_cafile)}
    assert not usual & {of_project, of_java, hidden}
    assert roots(scratch.workspace / "npm") == usual | {of_project}
    store = pkcs12.load_pkcs12((scratch.workspace / "java").read_bytes(), None)
    der = serialization.Encoding.DER
    assert {of_java, of_pip} < {c.certificate.public_bytes(der) for c in store.additional_certs}


@pytest.mark.usefixtures("distrust")
def test_a_session_without_rules_has_no_authority(scratch, backend):
    source = f"""if True:
        import sys, trio, stockade

        async def main():
            async with stockade.open_session(".", backend={backend!r}) as session:
                line = "printenv SSL_CERT_FILE"
                assert (await session.run(line)).exit_code == 1
                assert "cryptography" not in sys.modules
                assert await session.offer_download_only()
                assert (await session.run(line)).ok  # so the warm sandbox was not used

        trio.run(main)
    """
    subprocess.run(
        [sys.executable, "-c", source], cwd=scratch.workspace, check=True, timeout=HANG_LIMIT
    )


def shake_hands(signer, host, name):
    """Connect a strict client that asks for `name` to a server for `host`, and return it."""
    context = ssl.create_default_context(cadata=signer.certificate.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2", "http/1.1"])
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(back, there, server_hostname=name)
    server = signer.context_for(host).wrap_bio(there, back, server_side=True)
    for end in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    return client


LONG = ".".join(["a" * 60] * 3) + ".test"


@pytest.mark.parametrize("has_memfd", [True, False])
@pytest.mark.parametrize(
    ("host", "name"),
    [("a.test", "A.test"), ("127.0.0.1", "localhost"), ("::1", "::1"), (LONG, LONG)],
)
def test_a_strict_client_accepts_a_hosts_certificate(monkeypatch, host, name, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    client = shake_hands(authority.Authority(), host, name)
    assert client.selected_alpn_protocol() == "http/1.1"


def test_a_client_that_names_another_host_gets_no_certificate():
    with pytest.raises(ssl.SSLError, match="CALLBACK_FAILED"):
        shake_hands(authority.Authority(), "a.test", "b.test")

"""The CA's Secret and ConfigMap on the real API server. OpenSSL judges what is served."""

import asyncio
import base64
import dataclasses
import itertools
import json
import subprocess
import tempfile
from datetime import UTC, datetime, timedelta

import pytest

from fleetprof.errors import BadInputError, FleetprofError
from fleetprof_operator.channel.tls.authority import Authorities, OwnAuthority, advance
from fleetprof_operator.channel.tls.bundle import Ages, Bundle
from fleetprof_operator.channel.tls.certificates import make_authority, make_serving, to_pem
from fleetprof_operator.channel.tls.mounted import Mounted, read_folder
from fleetprof_operator.channel.tls.renewal import CertificateRenewer
from fleetprof_operator.kube.data_object import DataObject
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.options import ChannelOptions
from tests.support.faulty_api import write_kubeconfig
from tests.support.site import CA, TLS_NAME, Caller, Replica
from tests.support.waiting import wait_for
from tools.localcluster.cluster import API_SERVER_URL

YEAR = timedelta(days=365)
NOW = datetime.now(UTC)
KINDS = ("Secret", "ConfigMap")


@pytest.fixture
def options(site):
    emptied = [{"apiVersion": "v1", "kind": k, "metadata": {"name": CA}} for k in KINDS]
    site.kubectl("replace", "--force", "-f", "-", input="\n".join(map(json.dumps, emptied)))
    year_s = YEAR.total_seconds()
    return ChannelOptions(site.namespace, TLS_NAME, CA, None, CA, year_s, 3600, "agent", "a", 60, 9)


def own(kube, options):
    secret = DataObject(kube, "Secret", options.namespace, CA)
    return OwnAuthority(secret, Bundle(kube, options.namespace, CA), options)


def verifies(pair, bundle, folder, at=NOW):
    (folder / "bundle").write_text(bundle)
    argv = [
        "openssl",
        "verify",
        "-x509_strict",
        "-purpose=sslserver",
        "-trusted",
        folder / "bundle",
    ]
    argv += ["-verify_hostname", TLS_NAME, "-attime", str(int(at.timestamp()))]
    done = subprocess.run(argv, input=to_pem(pair.chain), capture_output=True, check=False)
    return done.returncode == 0


def put(site, kind, data):
    site.kubectl("patch", kind, CA, "--type=merge", "-p", json.dumps({"data": data}))


def mount(folder, authority, name=TLS_NAME, expires=NOW + YEAR):
    pair = make_serving(authority, name, expires)
    (folder / "tls.crt").write_bytes(to_pem(pair.chain))
    (folder / "tls.key").write_bytes(pair.key_pem)
    (folder / "ca.crt").write_bytes(to_pem(authority.chain))
    return pair


def test_replicas_that_race_agree_on_one_ca_that_suits_wrong_clocks(
    site, options, with_kube, tmp_path
):
    async def race(kube):
        renewers = [CertificateRenewer(kube, Metrics(), options) for _ in range(6)]
        await asyncio.gather(*(renewer.start() for renewer in renewers))
        return [renewer._serving for renewer in renewers]

    pairs, bundle = with_kube(race), site.bundle()
    assert bundle.count("BEGIN CERTIFICATE") == 1
    assert all(verifies(pair, bundle, tmp_path) for pair in pairs)
    assert verifies(pairs[0], bundle, tmp_path, NOW - 5 * YEAR)
    assert verifies(pairs[0], bundle, tmp_path, NOW + timedelta(days=15))
    assert not verifies(pairs[0], bundle, tmp_path, NOW + timedelta(days=32))


def test_the_leader_mends_what_is_corrupt_and_a_standby_only_follows(
    site, options, with_kube, tmp_path
):
    async def scene(kube):
        leader, standby = own(kube, options), own(kube, options)
        await leader.refresh(True)
        first = site.bundle()
        put(site, "configmap", {"ca.crt": "junk"})
        await standby.refresh(False)
        assert site.bundle() == "junk"
        await leader.refresh(True)
        assert site.bundle() == first

        put(site, "secret", {"ca.key": base64.b64encode(b"junk").decode()})
        await standby.refresh(False)
        assert verifies(standby.serving(), first, tmp_path)
        await leader.refresh(True)
        await standby.refresh(False)
        assert verifies(standby.serving(), site.bundle(), tmp_path)
        assert not verifies(standby.serving(), first, tmp_path)

        site.kubectl("delete", "secret,configmap", CA)
        await leader.refresh(True)
        assert verifies(leader.serving(), site.bundle(), tmp_path)

        put(site, "secret", {"version": base64.b64encode(b"2").decode()})
        with pytest.raises(FleetprofError, match="written by a later release"):
            await leader.refresh(True)

    with_kube(scene)


def test_a_secret_that_cannot_be_made_again_is_named(site, options, with_kube, tmp_path):
    site.kubectl("delete", "secret", CA)
    token, authority = site.token(None, None, "operator"), site.cluster.folder / "pki" / "ca.crt"
    kubeconfig = write_kubeconfig(tmp_path / "config", API_SERVER_URL, token, authority)
    with pytest.raises(FleetprofError, match=f"Secret {site.namespace}/{CA} does not exist"):
        with_kube(lambda kube: CertificateRenewer(kube, Metrics(), options).start(), kubeconfig)


def test_a_successor_signs_only_once_it_is_published_or_the_ca_has_expired():
    held = Authorities(make_authority(NOW + YEAR / 4), make_authority(NOW + YEAR))
    ages = Ages()
    assert advance(held, NOW, ages, YEAR, 0) is held
    assert advance(held, NOW + YEAR / 3, ages, YEAR, 0).signing is held.next
    assert advance(held, NOW + 2 * YEAR, ages, YEAR, 0).signing.expires > NOW + 2 * YEAR
    ages.see([held.next.certificate])
    assert advance(held, NOW, ages, YEAR, 3600) is held
    assert advance(held, NOW, ages, YEAR, 0) == (held.next, None, held.signing.certificate)


def test_a_rotation_overlaps_at_both_ends_and_ends_no_stream(site, options):
    site.cluster.add_node("rotating")
    token = site.token(site.pod("rotating"))
    with Replica(site, "--ca-overlap=2s") as operator:
        old = site.bundle()
        with Caller(operator, old, "rotating", token) as early:
            assert early.is_admitted()
            # The same key and name, nearer to their end.
            aged = _aged(site.get("secret", CA)["data"])
            with site.watched("configmap", CA, "data") as versions:
                put(site, "secret", {"ca.crt": base64.b64encode(aged.encode()).decode()})
                wait_for(lambda: len(operator.records("wrote the CA")) == 4, 60)
                new = wait_for(lambda: aged not in (now := site.bundle()) and now)
            assert early.call.is_active()
        bundles = [version["ca.crt"] for version in versions]
        assert bundles == [old, aged + new, new + aged, new]
        _, published, signed, dropped = (
            datetime.fromisoformat(record["time"]) for record in operator.records("wrote the CA")
        )
        assert min(signed - published, dropped - signed) >= timedelta(seconds=2)
        for authorities, admitted in ((new, True), (old, False)):
            with Caller(operator, authorities, "rotating", token) as late:
                assert late.is_admitted() == admitted
    site.cluster.reset()


def _aged(secret):
    pem = base64.b64decode(secret["ca.key"]) + base64.b64decode(secret["ca.crt"])
    with tempfile.NamedTemporaryFile(buffering=0) as both:
        both.write(pem)
        argv = ["openssl", "x509", "-in", both.name, "-signkey", both.name, "-days", "100"]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def test_a_user_s_new_ca_is_published_before_it_is_served_and_the_old_one_after(
    site, options, with_kube, tmp_path
):
    old, new = make_authority(NOW + YEAR), make_authority(NOW + YEAR)
    mount(tmp_path, old)

    async def scene(kube):
        bundle = Bundle(kube, site.namespace, CA)
        source = Mounted(tmp_path, bundle, dataclasses.replace(options, ca_overlap_s=0.5))
        await source.refresh(True)
        renewed = mount(tmp_path, old)
        await source.refresh(True)
        assert source.serving().chain == renewed.chain

        replaced, steps = mount(tmp_path, new), []
        async with asyncio.timeout(60):
            while bundle.authorities != new.chain:
                await source.refresh(True)
                steps.append((source.serving().chain, set(bundle.authorities)))
                await asyncio.sleep(0.05)
        both = {old.certificate, new.certificate}
        assert [step for step, _ in itertools.groupby(steps)] == [
            (renewed.chain, both),
            (replaced.chain, both),
            (replaced.chain, {new.certificate}),
        ]

        (tmp_path / "tls.key").write_text("half written")
        with pytest.raises(BadInputError, match="the key is"):
            await source.refresh(True)
        assert source.serving().chain == replaced.chain

    with_kube(scene)


def test_an_rsa_certificate_from_openssl_is_served(site, options, tmp_path):
    argv = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=mine"]
    argv += ["-addext", "subjectAltName=DNS:*.test.svc", "-keyout", "tls.key", "-out", "tls.crt"]
    subprocess.run(argv, cwd=tmp_path, capture_output=True, check=True)
    (tmp_path / "ca.crt").symlink_to("tls.crt")
    with (
        Replica(site, source=[f"--tls-dir={tmp_path}"]) as operator,
        Caller(operator, site.bundle(), "n", site.token(site.pod("n"))) as caller,
    ):
        assert caller.is_admitted()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder, ca: mount(folder, ca, name="other.svc"), "does not have the DNS name"),
        (lambda folder, ca: mount(folder, ca, expires=NOW - YEAR), "tls.crt expired"),
        (lambda folder, ca: (folder / "tls.key").write_bytes(ca.key_pem), "does not belong"),
        (lambda folder, ca: (folder / "ca.crt").write_text("junk"), "holds no PEM certificate"),
        (lambda folder, ca: (folder / "ca.crt").unlink(), "No such file"),
        (
            lambda folder, ca: (folder / "ca.crt").write_bytes(to_pem(make_authority(NOW).chain)),
            "not signed by a CA",
        ),
    ],
)
def test_a_folder_that_agents_would_refuse_is_an_error(tmp_path, spoil, words):
    authority = make_authority(NOW + YEAR)
    mount(tmp_path, authority)
    spoil(tmp_path, authority)
    with pytest.raises(BadInputError, match=words):
        read_folder(tmp_path, TLS_NAME)

"""The profile for Docker in Docker, with Debian's dockerd."""


def test_only_the_docker_profile_can_run_a_container(connect):
    client = connect('profiles.docker = { docker = true, images = ["localhost/harbor/*"] }')
    client.start().sh("! mount -t tmpfs tmpfs /mnt")
    sandbox = client.start("localhost/harbor/task:1", memory="1Gi")
    sandbox.sh("dockerd --iptables=false --bridge=none >/tmp/dockerd.log 2>&1 &")
    sandbox.sh("until docker info; do pgrep dockerd || { cat /tmp/dockerd.log; exit 1; }; sleep 0.3; done")
    sandbox.sh("docker load </busybox.tar")
    assert sandbox.sh("docker run --rm --network=none busybox:1 echo nested") == "nested"
    assert sandbox.sh("docker info --format '{{.Driver}}'") == "overlay2"

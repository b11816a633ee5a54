"""Templates."""

import pytest
from e2b import AsyncTemplate, BuildException, SandboxException, Template, wait_for_port


def test_an_image_becomes_a_template_with_a_size(create, image, experiment):
    assert not Template.exists(experiment)
    log = []
    built = Template.build(
        Template().from_image(image), experiment, cpu_count=2, memory_mb=512, on_build_logs=log.append
    )
    assert Template.exists(experiment)
    assert any(entry.message == "Starting the base" for entry in log)

    info = create(built.template_id).get_info()
    assert (info.template_id, info.cpu_count, info.memory_mb) == (experiment, 2, 512)
    assert [Template.delete(experiment), Template.delete(experiment)] == [True, False]
    assert not Template.exists(experiment)


@pytest.mark.anyio
async def test_tags_name_builds(create, image, experiment):
    await AsyncTemplate.build(AsyncTemplate().from_image(image), f"{experiment}:v1", memory_mb=256)
    await AsyncTemplate.build(AsyncTemplate().from_image(image), experiment, tags=["v2", "latest"], memory_mb=512)
    assert [create(f"{experiment}:{tag}").get_info().memory_mb for tag in ("v1", "latest")] == [256, 512]
    with pytest.raises(SandboxException, match="404"):
        create(experiment)


@pytest.mark.local
def test_steps_run_once_and_their_result_is_kept(create, image, experiment):
    template = (
        Template()
        .from_image(image)
        .run_cmd("id -un > /opt/by-root", user="root")
        .run_cmd("id -un > by-default")
        .set_user("builder")
        .set_workdir("/srv/app")
        .set_envs({"WHERE": '$HOME "$(id)"'})
        .run_cmd('echo "$WHERE" > note')
    )
    Template.build(template, experiment)
    Template.build(Template().from_template(experiment).run_cmd("echo more >> note"), f"{experiment}-more")
    Template.delete(experiment)

    shown = create(f"{experiment}-more").commands.run("id -un; pwd; cat /opt/by-root /home/user/by-default note")
    assert shown.stdout.splitlines() == ["builder", "/srv/app", "root", "user", '/home/builder "$(id)"', "more"]
    Template.delete(f"{experiment}-more")


@pytest.mark.local
def test_a_failed_build_shows_why_and_leaves_the_last_good_one(gateway, create, image, experiment):
    Template.build(Template().from_image(image), experiment)
    with pytest.raises(BuildException, match="step 2 exited with status 7:\nno luck"):
        Template.build(Template().from_image(image).run_cmd("true").run_cmd("echo no luck >&2; exit 7"), experiment)
    assert "no luck" not in str(gateway.sql("SELECT record FROM templates"))
    assert create(experiment).is_running()


@pytest.mark.local
def test_an_image_that_cannot_be_had_fails_the_build(gateway, experiment):
    missing = f"{gateway.url.removeprefix('http://')}/missing:1"
    with pytest.raises(BuildException, match="failed to start"):
        Template.build(Template().from_image(missing), experiment)
    assert not Template.exists(experiment)


def test_what_a_build_cannot_do_is_refused(image, experiment, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BuildException, match=r"does not support.*COPY"):
        Template.build(Template(file_context_path=tmp_path).from_image(image).copy("file", "/file"), experiment)
    with pytest.raises(BuildException, match=r"does not support.*start"):
        Template.build(Template().from_image(image).set_start_cmd("serve", wait_for_port(80)), experiment)

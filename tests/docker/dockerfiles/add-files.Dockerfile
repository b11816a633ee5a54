FROM debian-test:12
ADD scripts /scripts
ADD --chown=5:6 config/app.conf /etc/app/
ADD bundle.tar.gz pyproject.toml /both/

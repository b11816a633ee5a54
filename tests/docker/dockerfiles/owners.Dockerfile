FROM debian-test:12
RUN useradd -u 1500 app && groupadd -g 1600 staff2
COPY --chown=app config /by-name
COPY --chown=app:staff2 config/app.conf /new/parents/app.conf
COPY --chown=7:8 tests /made/on/the-way
COPY --chown=9 scripts/ /opt/
ARG OWNER=app
COPY --chown=${OWNER}:0 pyproject.toml /var/

FROM debian-test:12
COPY current /through-link
COPY config/default.conf /followed
COPY config /kept
RUN mkdir /real && ln -s real /alias && ln -s /real/target /pointer && ln /followed /hard
COPY config/app.conf /alias/
COPY scripts /alias/scripts
COPY pyproject.toml /pointer
COPY scripts/setup.sh /bin/

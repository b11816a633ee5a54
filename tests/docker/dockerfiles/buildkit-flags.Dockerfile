FROM --platform=$BUILDPLATFORM debian-test:12
ARG TARGETOS
COPY --link --chmod=750 scripts /scripts
COPY --chmod=0444 --chown=1:1 config/app.conf /app.conf
RUN --mount=type=cache,target=/root/.cache,sharing=locked \
    cd /root/.cache && echo $TARGETOS > /os

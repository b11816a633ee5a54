# Build from the repository's root:  docker build -f docker/Dockerfile -t sandgate .
# It works with both the classic builder and BuildKit.

FROM rust:1.100-bookworm AS build
# The Cargo profile. `dev` builds in less than half the time, and makes a slower gateway.
ARG PROFILE=release
WORKDIR /source
COPY . .
RUN cargo build --profile "$PROFILE" --locked --bin sandgate \
    && docker/make-root target/*/sandgate /image \
    && rm -rf target

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENV SANDGATE_LISTEN=0.0.0.0:8080 SANDGATE_DATA_DIR=/data/sandgate
EXPOSE 8080
ENTRYPOINT ["sandgate"]
CMD ["serve"]

# Build from the repository's root:  docker build -f docker/Dockerfile -t sandgate .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin sandgate && docker/make-root target/release/sandgate /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENV SANDGATE_LISTEN=0.0.0.0:8080 SANDGATE_DATA_DIR=/data/sandgate
EXPOSE 8080
ENTRYPOINT ["sandgate"]
CMD ["serve"]

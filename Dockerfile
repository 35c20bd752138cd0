# docker build --tag cairn:0.2.0 .
FROM rust:1-bookworm AS build
WORKDIR /cairn
COPY . .
RUN cargo build --release --locked --bin cairn

FROM debian:bookworm-slim
# Cairn loads libibverbs and its providers at run time, where a node uses RDMA.
# The chart's Job that restarts pods needs curl and jq.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl ibverbs-providers jq \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/cairn cairn
COPY --from=build /cairn/target/release/cairn /usr/local/bin/cairn
USER 10001:10001
ENTRYPOINT ["cairn"]
CMD ["--help"]

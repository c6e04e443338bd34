using System;

namespace Inlay.Interop
{
    /// <summary>
    /// A device with one stream. Its memory lasts as long as its handle, which each engine on it needs.
    /// </summary>
    internal sealed unsafe class Placement : IDisposable
    {
        private readonly IntPtr device;

        public Placement(Device choice)
        {
            inlay_device_config config;
            Native.inlay_device_config_init(&config, (nuint)sizeof(inlay_device_config));
            (config.device, config.device_index, config.context) = (choice.Kind, choice.Index, choice.Context);
            config.ignore_current_context = choice.IsCuda && choice.Context == IntPtr.Zero ? 1 : 0;
            Handle = InlayHandle.Own(device = Native.inlay_device_create(&config), Native.inlay_device_destroy);
            try
            {
                IntPtr stream;
                Calls.Check(Native.inlay_stream_create(device, &stream));
                (Kind, Context, Stream) = (choice.Kind, Native.inlay_device_context(device), stream);
            }
            catch
            {
                Handle.Dispose();
                throw;
            }
        }

        public InlayHandle Handle { get; }

        public int Kind { get; }

        public bool IsCuda => Kind == Native.INLAY_DEVICE_CUDA;

        public IntPtr Context { get; }

        public IntPtr Stream { get; }

        public IntPtr Allocate(nuint size) => Calls.Check(Native.inlay_alloc(device, size));

        public void Wait() => Calls.Check(Native.inlay_stream_wait(device, Stream));

        public void Upload<T>(ReadOnlySpan<T> source, IntPtr target) where T : unmanaged
        {
            fixed (T* start = &source.First())
            {
                nuint size = (nuint)source.Length * (nuint)sizeof(T);
                Calls.Check(Native.inlay_copy_to_device(device, target, (IntPtr)start, size, Stream));
            }
        }

        public void Download<T>(IntPtr source, Span<T> target) where T : unmanaged
        {
            fixed (T* start = target)
            {
                nuint size = (nuint)target.Length * (nuint)sizeof(T);
                Calls.Check(Native.inlay_copy_to_host(device, (IntPtr)start, source, size, Stream));
            }
        }

        public void Dispose() => Handle.Dispose();
    }
}
